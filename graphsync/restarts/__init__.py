"""What outlives the processes of a job that `graphsync run` launches again."""
