"""`image_classification`, and images as a viewer shows them."""
