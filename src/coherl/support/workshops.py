from coherl.support.files import new_folder

__all__ = ["new_folder"]
