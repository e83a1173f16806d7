from storage_core.table.hooks import after_write as tagged

__all__ = ["tagged"]
