- title: Get started
  sections:
  - local: quickstart
    title: Quick start
- title: Guides
  sections:
  - local: padding
    title: Padding and packing
  - local: generation
    title: Generation
  - local: finetuning
    title: Fine-tuning
  - local: fp8
    title: FP8
  - local: backends
    title: Back ends and functions
  - local: flash_attn
    title: Code that imports flash-attn
  - local: benchmarks
    title: Benchmarks
- title: Models
  sections:
  - local: architectures
    title: Architectures
  - local: model_doc/gemma
    title: Gemma
  - local: model_doc/gemma2
    title: Gemma 2
  - local: model_doc/gemma3_text
    title: Gemma 3
  - local: model_doc/granite
    title: Granite
  - local: model_doc/llama
    title: Llama
  - local: model_doc/ministral
    title: Ministral
  - local: model_doc/mistral
    title: Mistral
  - local: model_doc/mixtral
    title: Mixtral
  - local: model_doc/olmo2
    title: OLMo 2
  - local: model_doc/olmo3
    title: OLMo 3
  - local: model_doc/persimmon
    title: Persimmon
  - local: model_doc/phi
    title: Phi
  - local: model_doc/phi3
    title: Phi-3
  - local: model_doc/qwen2
    title: Qwen2
  - local: model_doc/qwen3
    title: Qwen3
  - local: model_doc/qwen3_moe
    title: Qwen3-MoE
  - local: model_doc/smollm3
    title: SmolLM3
- title: Development
  sections:
  - local: kernels
    title: How the kernels work
  - local: testing
    title: Testing
