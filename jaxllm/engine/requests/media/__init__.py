"""The images and audio of a prompt, from their sources to their places among its tokens."""
