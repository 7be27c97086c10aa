"""From a legal graph to a Core AI asset, an `.aimodel` folder."""
