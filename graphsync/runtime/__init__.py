"""Joining and leaving the job, and its group of workers."""
