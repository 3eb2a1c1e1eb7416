"""The page of `eval`: where a model goes wrong, or where it differs from its teacher."""
