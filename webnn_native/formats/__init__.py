"""From a legal graph to a file, with a folder for each format. No runtime is imported here."""
