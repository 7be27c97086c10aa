"""TFLite as a target: the tables, the lowerings, the flatbuffer writer, and LiteRT."""
