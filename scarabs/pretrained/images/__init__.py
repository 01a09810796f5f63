"""Images as a viewer shows them."""
