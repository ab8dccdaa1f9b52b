"""One GPU's check, speeds and loss curves, in one Markdown file that a user can send us."""
