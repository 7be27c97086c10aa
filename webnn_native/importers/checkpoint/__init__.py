"""Language models as people publish them: `config.json` with safetensors, or GGUF."""
