"""Files at URLs. `Url` needs nothing but the standard library; fsspec is imported with the first request."""
