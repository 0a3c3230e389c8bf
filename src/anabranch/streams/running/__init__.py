"""Run the stages of a batch job from the client.

`terminals` starts a `job`. `diverting` writes the records that failed, and `report` and `progress`
show what the job did. `whole_records` completes the record in an error's note.
"""
