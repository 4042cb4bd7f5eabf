cpdef bytes encode_body(body, json, bint persistent, dict properties)
cpdef bytes encode_header(body_size, dict properties)
