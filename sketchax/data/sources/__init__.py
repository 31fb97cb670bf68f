"""The first stage of the data pipeline: from a source string to the examples of each split.

    listing, split_names, splits   Which files a source has, and the split that each belongs to
    files, decompression           The bytes, text and lines of one file
    formats/                       The records of one file. Add a data format there
    parts                          What a source of text or pairs returns
    text_files                     Which files of a text source are data, and of which kind
    plain_text, fields, parallel   Passages, documents and pairs
    standard_library               The default corpus
    labelled_images                What a source of images returns
    idx, synthetic_digits          Images
    tfds/                          Documents, pairs and images from TensorFlow Datasets
    hub                            A published model's files

`sketchax.data.resolve` chooses among them for a source of text.
"""
