"""Images and audio on the host: decoding, and what each family makes of them for its tower."""
