"""Pixtral, the vision encoder of Mistral 3."""
