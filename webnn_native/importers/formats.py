"""Recognises files by their first bytes: the formats that load, and those that people pass by mistake."""

_TFLITE, _GGUF = b"TFL3", b"GGUF"
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (0, b"PK\x03\x04", "a ZIP archive, such as a PyTorch checkpoint or an .npz file"),
    *((0, bytes([0x80, protocol]), "a Python pickle, such as a PyTorch checkpoint") for protocol in range(2, 6)),
    (0, b"\x1f\x8b", "a gzip archive"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model"),
    (0, _GGUF, "a GGUF file"),
    (4, _TFLITE, "a TFLite model"),
    (4, b"ORTM", "an ORT-format model"),
    (6, b"\0\0{", "a safetensors file"),
    (0, b"<", "a web page"),
    (0, b"{", "JSON text"),
)


def is_tflite(head: bytes | memoryview) -> bool:
    return head[4:8] == _TFLITE


def is_gguf(head: bytes) -> bool:
    return head.startswith(_GGUF)


def why_unreadable(head: bytes, wanted: str) -> str | None:
    """What a file that starts with `head` is, in place of the `wanted` format; None if that is not known."""
    if not head:
        return "it is empty"
    kind = next((kind for offset, signature, kind in _SIGNATURES if head.startswith(signature, offset)), None)
    return kind and f"it is not {wanted}, but {kind}"
