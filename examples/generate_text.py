"""Continue a text with a small language model, through a Decoder, which keeps the key-value cache.

If the model's file is not there yet, it is first exported from the Hugging Face Hub.

Needs: pip install ".[generate]"; and for the export: pip install torch transformers onnxscript
"""

import argparse
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import webnn_native as webnn


def export(repository: str, path: Path) -> None:
    """One step of the model, with the cache as inputs and outputs under the names that Decoder looks for."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(
                repository, dtype=torch.float32, attn_implementation="eager"
            )

        def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
            cache = DynamicCache(list(zip(past[::2], past[1::2])))
            logits = self.model(input_ids=ids, past_key_values=cache).logits
            return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]

    step, ids = Step().eval(), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        past = step(torch.tensor([[1, 2]]), [])[1:]
    slots = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(past))]
    torch.onnx.export(
        step,
        (ids, past),
        path,
        input_names=["input_ids", *(f"past_key_values.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=({1: "new"}, [{2: "past"}] * len(past)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, nargs="?", default="smollm2.onnx", help="the .onnx file (%(default)s)")
    parser.add_argument(
        "source",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the model's name on the hub (%(default)s), or its tokenizer.json",
    )
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", help="such as int8")
    args = parser.parse_args()

    is_local = Path(args.source).is_file()
    file = args.source if is_local else hf_hub_download(args.source, "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    prompt = tokenizer.encode(args.prompt).ids
    if not len(prompt) or args.tokens < 1:
        parser.error("give a prompt, and ask for a token or more")
    if not (is_local or args.model.exists()):
        export(args.source, args.model)
    model = webnn.load(args.model, webnn.create_context(backend=args.backend, precision=args.precision))
    decoder = webnn.Decoder(model, max_length=len(prompt) + args.tokens)

    print(args.prompt, end="")
    tokens, shown = list(prompt), len(tokenizer.decode(prompt))
    for token in decoder.generate(prompt, max_new_tokens=args.tokens):
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may take several tokens.
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))

    # The prompt is still in the cache, so another continuation of it starts at once.
    decoder.reset(len(prompt))
    start = time.perf_counter()
    sampled = list(decoder.generate([], max_new_tokens=args.tokens, temperature=0.8, top_p=0.95, seed=0))
    print(f"\n\nSampled, at {len(sampled) / (time.perf_counter() - start):.1f} tokens a second:")
    print(tokenizer.decode([*prompt, *sampled]))


if __name__ == "__main__":
    main()
