"""Reports, daily, the versions that some consumer has not finished."""
