"""From a schema, a regex or tools to the tokens that may come next."""
