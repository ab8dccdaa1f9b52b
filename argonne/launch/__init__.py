"""Running a job: starting its workers, supervising them and showing their progress."""
