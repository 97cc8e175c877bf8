"""Install the package as a user would, in fresh environments outside the checkout, and run what the README promises.

The argument is the torch to pin. The wheel gets that one. So does the sdist, without Triton, as on macOS and Windows.
The install from the git URL, which takes the last commit, gets the newest torch that the package allows. The
three environments are checked side by side.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_MODEL = f"""
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("{SMOLLM2}", **sizes)).save_pretrained("tiny")
AutoTokenizer.from_pretrained("{SMOLLM2}").save_pretrained("tiny")
"""
LOAD_WITHOUT_IMPORT = """
from transformers import AutoModel
print(AutoModel.from_pretrained("tiny", attn_implementation="flash_attention_2"))
"""
ROWS = "--model", "tiny", "--length", "9", "--length", "3"
# Each command, and what it must print.
COMMANDS = [
    (("env",), r"(?s)auto: runs torch.*triton: cannot run"),
    (("generate", SMOLLM2, "The capital of France is", "--max-new-tokens", "4"), "Paris"),
    (("quantize", "tiny", "--calibration", ROOT / "LICENSE", "--output", "tiny-fp8"), "KL divergence"),
    (("generate", "tiny-fp8", "Hello", "--max-new-tokens", "2", "--jsonl"), '"new_tokens": 2'),
    (("run", "env/bin/python", "-c", LOAD_WITHOUT_IMPORT), "LlamaFlashAttention2"),
    (("bench", "attention"), "needs (an NVIDIA|a) GPU"),
    (("bench", "forward", *ROWS, "--repeats", "1"), "speed-up"),
    (("bench", "generate", "--model", "tiny", "--case", "ragged"), "tokens/s"),
]
FINETUNE = "bench", "finetune", *ROWS, "--attention", "ours", "--base", "16-bit", "--compile", "off", "--plot", "a.png"


def run(*command, folder, expected="", may_fail=False):
    """With no GPU, and nothing of the checkout on the path."""
    dropped = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONUTF8": "1"}
    environment["OMP_NUM_THREADS"] = "1"  # the environments share the cores, and torch's threads spin while they wait
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    output = result.stdout + result.stderr
    if (result.returncode and not may_fail) or not re.search(expected, output):
        sys.exit(f"{output}\n{' '.join(map(str, command))} failed, or did not print {expected!r}.")
    return output


def check(requirement, torch, has_triton):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        python, command = (Path(folder, "env/bin", name) for name in ("python", "transformers-fa2"))

        def install(*requirements):
            run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements, folder=folder)
            if not has_triton:
                run(python, "-m", "pip", "uninstall", "--yes", "triton", folder=folder)

        install(*[torch] * bool(torch), requirement)
        example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
        run(python, "-c", example, folder=folder, expected=r"Gravity is \w+")
        run(python, "-c", TINY_MODEL, folder=folder)
        for arguments, expected in COMMANDS:
            run(command, *arguments, folder=folder, expected=expected, may_fail="attention" in arguments)
        install("transformers-fa2[finetune]")  # of the installed package
        run(command, *FINETUNE, folder=folder, expected="real tokens/s")
        triton = r"triton: \d" if has_triton else "triton: not installed"
        facts = run(python, "-m", "transformers_fa2", "env", folder=folder, expected=triton)
    versions = ", ".join(re.findall(r"(?m)^(?:torch|transformers|triton): .*", facts))
    print(f"{requirement.rpartition('/')[2]} works with {versions} ({time.monotonic() - start:.0f} s)", flush=True)


def main(torch):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        checks = [pool.submit(check, f"git+{ROOT.as_uri()}", None, has_triton=True)]
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
        checks.append(pool.submit(check, next(Path(folder).glob("*.whl")).as_uri(), torch, has_triton=True))
        checks.append(pool.submit(check, next(Path(folder).glob("*.tar.gz")).as_uri(), torch, has_triton=False))
        for future in checks:
            future.result()  # this raises what the check has raised


if __name__ == "__main__":
    main(*sys.argv[1:])
