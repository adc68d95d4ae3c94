"""The bundled variants, a file a model family."""
