"""The journal in; tables, text, HTML, plots and saved files out. It needs neither IPython nor the compiler."""
