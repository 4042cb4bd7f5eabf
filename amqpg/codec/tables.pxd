cimport cython

cdef int _SIZED, _UNKNOWN, _TABLE, _ARRAY
cdef bytes _WIDTHS
cdef tuple _OCTETS
cdef dict _NUMBERS
cdef object _pack_size, _pack_sized, _pack_int32, _pack_int64, _pack_double

@cython.locals(text=str)
cpdef bytes encode_text(value, name)
@cython.locals(data=bytes)
cpdef bytes encode_short_string(value, name)
@cython.locals(data=bytes)
cpdef bytes encode_table(table, name=*)
cdef bytes _encode_fields(table, int depth)
cdef bytes _encode_items(items, int depth)
@cython.locals(data=bytes)
cdef bytes _encode_value(value, int depth)
cdef bytes _encode_integer(value)

@cython.locals(number=cython.ulonglong, index=Py_ssize_t)
cpdef unsigned long long read_long_long(bytes data, Py_ssize_t at) except? 0
@cython.locals(end=Py_ssize_t)
cpdef Py_ssize_t short_string_end(bytes data, Py_ssize_t at, Py_ssize_t limit) except -1
@cython.locals(size=cython.longlong)
cpdef Py_ssize_t sized_end(bytes data, Py_ssize_t at, Py_ssize_t limit) except -1
@cython.locals(width=int)
cdef Py_ssize_t _value_end(bytes data, Py_ssize_t at, Py_ssize_t limit) except -1
@cython.locals(end=Py_ssize_t)
cpdef tuple decode_table(bytes data, Py_ssize_t at=*)
@cython.locals(key_end=Py_ssize_t)
cdef dict _decode_fields(bytes data, Py_ssize_t at, Py_ssize_t end, int depth)
@cython.locals(start=Py_ssize_t)
cdef list _decode_items(bytes data, Py_ssize_t at, Py_ssize_t end, int depth)
@cython.locals(tag=int)
cdef _decode_value(bytes data, Py_ssize_t at, Py_ssize_t end, int depth)
cpdef Py_ssize_t check_table(bytes data, Py_ssize_t at, int max_depth) except -1
@cython.locals(end=Py_ssize_t, tag=int)
cpdef Py_ssize_t check_value(bytes data, Py_ssize_t at, Py_ssize_t limit, int levels) except -1
cdef _check_nested(bytes data, Py_ssize_t at, Py_ssize_t end, bint keyed, int levels)
