"""Results as text, as pages and as pictures. Every figure in them comes from the layers below."""
