"""Random images and sounds, in each of the layouts that towers take.

A signature does not tell the layout, so each function yields several guesses: a name, the arguments, and the name of
the argument that masks the padding, if there is one.
"""

import torch
from transformers import PreTrainedConfig

from tests.architectures.tiny_configs import IMAGE_SIZE, PATCH_SIZE

ROWS = 3
# The images differ in size, so that attention from one into the next shows. Each is (frames, height, width) in patches.
GRIDS = ((1, 4, 4), (1, 8, 4), (1, 4, 8))
# A whole number of frames for the usual strides, which are 320, 1280 and 1920.
SAMPLES = 7680
MERGE_SIZES = ("merge_sizes", "image_merge_sizes")
REAL_SHARES = (1.0, 0.75, 0.5)
SOUND_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask")


def setting(config, *names, default=None):
    """The first of `names` that is set in a config or in any of its parts. A tower's own config is asked first."""
    parts = [part for part in vars(config).values() if isinstance(part, PreTrainedConfig)]
    for owner in (getattr(config, "vision_config", None), config):
        for name in names:
            if (value := getattr(owner, name, None)) is not None:
                return value
    return next((value for part in parts if (value := setting(part, *names)) is not None), default)


def pair(value):
    return tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)


def shares_mask(length):
    return (torch.arange(length) < length * torch.tensor(REAL_SHARES)[:, None]).long()


def images(config, names):
    name = next((name for name in ("pixel_values", "pixel_values_videos") if name in names), None)
    grid_name = next((name for name in ("image_grid_thw", "grid_thw") if name in names), None)
    if not name and not grid_name:
        return
    channels = setting(config, "num_channels", "in_channels", default=3)
    patch = pair(setting(config, "patch_size", default=PATCH_SIZE))[0]
    grids = torch.tensor(GRIDS)
    if grid_name:
        name = name or "hidden_states"
        count = int(grids.prod(1).sum())
        frames = setting(config, "temporal_patch_size", "patch_temporal", default=1)
        layout = {grid_name: grids} | {key: torch.full((ROWS,), 2) for key in names if key in MERGE_SIZES}
        square = channels, patch, patch
        for shape in [(count, channels * frames * patch**2), (count, *square), (1, count, *square)]:
            yield "packed images", {name: torch.randn(shape), **layout}, None
        return
    if "spatial_shapes" in names:
        shapes = torch.tensor([(4, 4), (2, 6), (4, 2)])
        mask_name = "pixel_attention_mask" if "pixel_attention_mask" in names else "attention_mask"
        patches = torch.randn(ROWS, 16, channels * patch**2)
        yield "padded images", {name: patches, "spatial_shapes": shapes, mask_name: shares_mask(16)}, mask_name
    size = pair(setting(config, "image_size", default=4 * IMAGE_SIZE))
    sizes = {"image_sizes": torch.tensor([size] * ROWS)} if "image_sizes" in names else {}
    if position_name := next((key for key in ("pixel_position_ids", "image_position_ids") if key in names), None):
        # Gemma 4 takes patches with their coordinates, which are -1 in the padding.
        positions = torch.cartesian_prod(torch.arange(12), torch.arange(3)).flip(1).repeat(ROWS, 1, 1)
        positions[shares_mask(36) == 0] = -1
        for side in (patch, patch * setting(config, "pooling_kernel_size", default=1)):
            yield "padded images", {name: torch.rand(ROWS, 36, channels * side**2), position_name: positions}, None
    pixels = torch.randn(ROWS, channels, *size)
    real_pixels = shares_mask(size[1])[:, None].repeat(1, size[0], 1)
    if "pixel_mask" in names:
        yield "padded images", {name: pixels, "pixel_mask": real_pixels}, None
    if "patch_attention_mask" in names:
        real_patches = real_pixels[:, ::patch, ::patch].bool()
        yield "padded images", {name: pixels, "patch_attention_mask": real_patches}, "patch_attention_mask"
    yield "images", {name: pixels, **sizes}, None
    if sizes:
        yield "images", {name: pixels}, None
    for frames in (setting(config, "num_frames", "frames_per_clip", default=1), 2):
        yield "images in frames", {name: torch.randn(ROWS, frames, channels, *size), **sizes}, None


def sounds(config, names):
    mask_names = SOUND_MASKS if "input_ids" in names else (*SOUND_MASKS, "attention_mask")
    mask_name = next((name for name in mask_names if name in names), None)

    def sound(kind, name, shape, length):
        mask = {mask_name: shares_mask(length)} if mask_name else {}
        return kind, {name: torch.randn(ROWS, *shape), **mask}, mask_name

    if "input_features" in names:
        bins = setting(config, "num_mel_bins", "feature_size", "input_feat_size", "input_dim", default=128)
        # Whisper's encoder takes one length only, which its convolutions halve.
        length = 2 * setting(config, "max_source_positions", default=48)
        # This one encoder takes the mask of its frames after the convolutions, and silently cuts a longer one.
        mask_length = length // 2 if config.model_type == "voxtral_realtime_encoder" else length
        yield sound("spectrograms", "input_features", (bins, length), mask_length)
        yield sound("spectrograms", "input_features", (length, bins), length)
        # Qwen's encoders cut their input into chunks of 100 frames.
        yield sound("spectrograms", "input_features", (bins, 400), 400)
        if "feature_lens" in names:
            lengths = shares_mask(400).sum(1)
            features = torch.randn(bins, int(lengths.sum()))
            yield "packed spectrograms", {"input_features": features, "feature_lens": lengths}, None
        yield "spectrograms", {"input_features": torch.randn(ROWS, bins, length)}, None
    if "input_values" in names:
        yield sound("waveforms", "input_values", (SAMPLES,), SAMPLES)
        yield sound("waveforms", "input_values", (1, SAMPLES), SAMPLES)
        if shape := tuple(filter(None, (setting(config, "max_length"), setting(config, "num_mel_bins")))):
            yield "spectrograms", {"input_values": torch.randn(ROWS, *shape)}, None


def split_between_rows(total, arguments):
    """How many of `total` features belong to each row. A sound's are filled in in order, so any split will do."""
    weights = [height * width for _, height, width in GRIDS] if "image_grid_thw" in arguments else [1] * ROWS
    counts = [total * weight // sum(weights) for weight in weights]
    counts[0] += total - sum(counts)
    return counts
