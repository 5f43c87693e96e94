"""The encoders of images and audio, and the layers that they share."""
