def write_report(run, verdict):
    pass
