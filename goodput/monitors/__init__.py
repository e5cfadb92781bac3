"""Evidence about a job, and what it means: failure causes, hangs and stragglers."""
