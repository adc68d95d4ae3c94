"""From a Hugging Face model to a spec, for `attnc new`, by running its code with no weights."""
