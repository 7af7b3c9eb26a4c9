"""What several results share: lines of a summary, documents, canvases and files."""
