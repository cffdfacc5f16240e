"""From records to conclusions. Pure: nothing here measures or prints."""
