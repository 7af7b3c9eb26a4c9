"""Tables, verdicts, plots and files: functions of a result's dataset."""
