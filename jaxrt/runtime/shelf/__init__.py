"""What one process keeps on disk so that the next starts sooner. It never changes a result."""
