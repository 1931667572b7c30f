"""Running graphs: the Session, the init barrier and monitored training."""
