"""The plain-data record of all that the compiler did. It depends on no other stage and keeps no tensor alive."""
