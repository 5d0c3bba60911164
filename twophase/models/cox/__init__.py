"""Cox regression for full cohorts and two-phase samples."""
