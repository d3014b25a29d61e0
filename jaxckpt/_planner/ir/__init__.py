"""The intermediate representation: graphs, schedules, and what each primitive allows."""
