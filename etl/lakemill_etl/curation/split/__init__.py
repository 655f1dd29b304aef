"""Which documents are held out, and the history that keeps a trained-on document from ever being one."""
