"""TFLite models, through the schema that LiteRT ships."""
