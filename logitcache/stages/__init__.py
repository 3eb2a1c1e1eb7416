"""The commands as functions: settings in, result out."""
