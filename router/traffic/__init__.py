"""What finished requests leave behind: spans, the page's charts, and the slow and failed ones."""
