"""The ops that models are written in, and the devices that run them."""
