"""OpenVINO, on x86-64 processors and on Intel's GPUs and NPUs."""
