"""Transcribe a WAV file with Whisper: an encoder runs once for each 30 seconds, and a Decoder reads its output.

The folder has encoder_model.onnx, tokenizer.json, and a decoder, such as Optimum's decoder_model_merged.onnx.
If it is not there yet, it is first exported from the Hugging Face Hub.

Needs, for the export: pip install torch transformers onnxscript
"""

import argparse
import shutil
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import webnn_native as webnn

RATE, WINDOW, HOP, SECONDS, MAX_TOKENS = 16000, 400, 160, 30, 448
ENCODER, DECODERS = "encoder_model.onnx", ("decoder_model_merged.onnx", "decoder_with_cache.onnx")


def export(repository: str, folder: Path) -> None:
    import torch
    from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration

    whisper = WhisperForConditionalGeneration.from_pretrained(
        repository, dtype=torch.float32, attn_implementation="eager"
    ).eval()

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.whisper = whisper

        def forward(self, ids: torch.Tensor, audio: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
            own = DynamicCache(list(zip(past[::2], past[1::2])))
            cache = EncoderDecoderCache(own, DynamicCache())
            logits = self.whisper(decoder_input_ids=ids, encoder_outputs=(audio,), past_key_values=cache).logits
            return [logits, *(part for layer in own.layers for part in (layer.keys, layer.values))]

    step, features = Step().eval(), torch.zeros(1, whisper.config.num_mel_bins, SECONDS * RATE // HOP)
    with torch.no_grad():
        audio = whisper.model.encoder(features)[0]
        past = step(torch.tensor([[1, 2]]), audio, [])[1:]
    slots = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(past))]
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(repository, "tokenizer.json"), folder / "tokenizer.json")
    torch.onnx.export(
        step,
        (torch.tensor([[1, 2, 3]]), audio, past),
        folder / DECODERS[1],
        input_names=["input_ids", "encoder_hidden_states", *(f"past_key_values.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=({1: "new"}, None, [{2: "past"}] * len(past)),
    )
    torch.onnx.export(whisper.model.encoder, (features,), folder / ENCODER, input_names=["input_features"])


def read_sound(path: Path) -> np.ndarray:
    """One channel at 16 kHz, from -1 to 1."""
    with wave.open(str(path)) as file:
        width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
        data = file.readframes(file.getnframes())
    samples = np.frombuffer(data, np.uint8, len(data) - len(data) % (width * channels)).reshape(-1, channels, width)
    # The last byte of a sample has its sign, but for samples of one byte, which are unsigned.
    top = samples[..., -1] - 128.0 if width == 1 else samples[..., -1].view(np.int8) + samples[..., -2] / 256
    sound = top.mean(axis=1) / 128
    count = len(sound) * RATE // rate
    return np.fft.irfft(np.fft.rfft(sound), count) * RATE / rate if rate != RATE and count else sound[:count]


def log_mel(sound: np.ndarray, bins: int) -> np.ndarray:
    """The spectrogram that Whisper was trained on. Its mel scale is linear up to 1 kHz, and logarithmic above."""
    padded = np.pad(np.pad(sound, (0, SECONDS * RATE - len(sound))), WINDOW // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = [np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bins)]
    levels = np.log10(np.maximum(triangles @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] + 4) / 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sound", type=Path, help="a WAV file of integer samples")
    parser.add_argument("--folder", type=Path, default="whisper-tiny", help="of the model (%(default)s)")
    parser.add_argument("--source", default="openai/whisper-tiny", help="the model on the hub (%(default)s)")
    parser.add_argument("--language", default="en")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    try:
        sound = read_sound(args.sound)
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"cannot read {args.sound} as a WAV file of integer samples: {error}")
    if not (args.folder / ENCODER).exists():
        export(args.source, args.folder)
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    names = ("endoftext", "startoftranscript", args.language, "transcribe", "notimestamps")
    end, *prompt = (tokenizer.token_to_id(f"<|{name}|>") for name in names)
    if None in prompt:
        parser.error(f"the model has no token for the language {args.language!r}")

    context = webnn.create_context(backend=args.backend)
    encoder = webnn.load(args.folder / ENCODER, context)
    decoder_file = next(filter(Path.exists, (args.folder / name for name in DECODERS)), args.folder / DECODERS[0])
    decoder = webnn.Decoder(webnn.load(decoder_file, context), max_length=MAX_TOKENS)
    bins = encoder.inputs["input_features"].shape[1]

    def only_text(logits: np.ndarray) -> None:
        logits[end + 1 :] = -np.inf  # The tokens for languages, tasks and times.

    for start in range(0, len(sound), SECONDS * RATE):
        features = log_mel(sound[start : start + SECONDS * RATE], bins if isinstance(bins, int) else 80)
        audio, *_ = encoder.run({"input_features": features}).values()
        decoder.reset()
        tokens = decoder.generate(
            prompt,
            max_new_tokens=MAX_TOKENS // 2,
            stop=[end],
            adjust=only_text,
            inputs={"encoder_hidden_states": audio},
        )
        print(tokenizer.decode(list(tokens)).strip())


if __name__ == "__main__":
    main()
