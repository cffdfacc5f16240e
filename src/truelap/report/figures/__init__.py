"""What each kind of result looks like, as data that a page or a picture is drawn from."""
