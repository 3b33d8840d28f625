"""The 72 feature maps of Itti and Baldi’s model."""
