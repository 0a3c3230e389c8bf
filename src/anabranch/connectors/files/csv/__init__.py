"""CSV as spreadsheets and people save it."""
