"""One file for each model family: its config, its pattern of layers and its tensor names."""
