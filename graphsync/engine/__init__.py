"""Who has asked for what: agreement, launch order, deadlines and diagnoses."""
