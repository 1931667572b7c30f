"""Questions about a graph. Nothing here communicates, or needs a job."""
