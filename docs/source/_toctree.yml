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
  - local: model_doc/llama
    title: Llama
  - local: model_doc/mistral
    title: Mistral
  - local: model_doc/phi
    title: Phi
  - local: model_doc/persimmon
    title: Persimmon
- title: Development
  sections:
  - local: kernels
    title: How the kernels work
  - local: testing
    title: Testing
