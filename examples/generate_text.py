"""Ask a small language model a question, and then have it sort some reviews, as JSON and in one batch.

The first run downloads the model from the Hugging Face Hub.
"""

import argparse
import json

import webnn_native as webnn

REVIEWS = ["I love this kettle, it is wonderful.", "Terrible. It broke after a day.", "The best that I have ever had!"]
VERDICT = {
    "type": "object",
    "properties": {"sentiment": {"enum": ["positive", "negative"]}},
    "required": ["sentiment"],
    "additionalProperties": False,
}


def asking(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model",
        nargs="?",
        default="hf://HuggingFaceTB/SmolLM2-135M-Instruct/model.safetensors",
        help="an hf:// name (%(default)s), a checkpoint's folder, or a .gguf or .onnx file",
    )
    parser.add_argument("tokenizer", nargs="?", help="a tokenizer.json or a repository, if the model has none")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=128, help="the most that the answer may have")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", help="such as int8")
    args = parser.parse_args()

    context = webnn.create_context(backend=args.backend, precision=args.precision)
    chat = webnn.LanguageModel(args.model, context, tokenizer=args.tokenizer)

    for text in chat.stream(asking(args.prompt), max_new_tokens=args.tokens):
        print(text, end="", flush=True)
    print("\n")

    questions = [asking(f"Review: {review}\nIs the sentiment positive or negative?") for review in REVIEWS]
    for review, verdict in zip(REVIEWS, chat.generate_batch(questions, json_schema=VERDICT)):
        print(json.loads(verdict), review)


if __name__ == "__main__":
    main()
